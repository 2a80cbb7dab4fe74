"""The report: its page, and the folder that holds it."""
