"""The tuned CPU path: any graph, rewritten into fused steps over reused buffers."""
