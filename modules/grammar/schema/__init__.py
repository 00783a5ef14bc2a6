"""JSON Schema, rewritten into what llguidance can enforce, and checked afterwards for the rest."""
