"""Finding out what holds a job's memory."""
