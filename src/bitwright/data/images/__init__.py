"""Images as samples. `files` and `deep` decode them, and `preprocessing` turns them into a model's input."""
