"""What runs in the job's own processes. It is loaded as Python starts, and imports torch only once the job has."""
