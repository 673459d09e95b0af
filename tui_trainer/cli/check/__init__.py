"""`check`: builds a job, tries it, reports, and leaves nothing behind."""
