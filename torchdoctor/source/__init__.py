"""Read the user's code without running it. Both the command and its workers use this."""
