"""Vertex AI's Model Registry and endpoints: `ctrforge vertex register`, `deploy` and `rollback`."""
