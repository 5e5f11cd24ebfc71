"""Results as terminal tables and as self-contained HTML pages."""
