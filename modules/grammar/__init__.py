"""Parse, analyse, lower and match constraints. Knows no model and no torch."""
