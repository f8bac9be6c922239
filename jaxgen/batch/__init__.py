"""A file of prompts to a file of records, as a job that can be killed and run again."""
