"""What a remote handler is written with."""

from lowtide.jobs.in_job.remote import Done, Failed, NotSent, Pending, Remote

__all__ = ["Done", "Failed", "NotSent", "Pending", "Remote"]
