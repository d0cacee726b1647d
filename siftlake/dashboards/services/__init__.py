"""Queries and actions behind the pages and the HTTP routes. Nothing here imports Streamlit."""
