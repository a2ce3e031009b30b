"""`ctrforge doctor`, which checks that this machine can train, resume, save and score."""

from trainer.doctor.job import doctor

__all__ = ["doctor"]
