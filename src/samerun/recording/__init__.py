"""The active recording: steps, budget, background writing and the script launcher."""
