"""A run, from preflight to results. Start reading at job.py."""
