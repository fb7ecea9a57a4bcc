"""Files that make samples by their names: alone, with partners, or in classes."""
