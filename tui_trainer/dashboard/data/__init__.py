"""What the dashboard keeps of a run, in bounded memory."""
