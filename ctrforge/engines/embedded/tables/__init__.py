"""Embedding tables and their lazy optimizer updates."""
