"""Proves that this machine can train, resume, save and score. See docs/doctor.md."""

from trainer.doctor.job import doctor

__all__ = ["doctor"]
