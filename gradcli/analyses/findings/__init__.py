"""The checks behind `doctor`, each of which takes evidence to findings."""
