"""From numbers to lines of text."""
