"""Run the user's own training script, recognise its steps, and watch what happens in them."""
