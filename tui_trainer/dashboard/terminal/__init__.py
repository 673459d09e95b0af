"""The one place that touches Textual's private parts."""
