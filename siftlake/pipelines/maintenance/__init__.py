"""Commands that query, verify and maintain a whole lake."""
