"""From an exception to the user's line, and to what the failing operation wanted."""
