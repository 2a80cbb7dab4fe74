"""`gradcli init`: a first recipe, from a bundled example or from the user's own files."""
