"""Reading what Redis knows of jobs and workers."""
