"""A folder in, records out. job.py is the way in; the job drives an `Engine` as any other program would."""
