"""The Streamlit dashboard. It displays the results of commands, and changes the lake only through runs."""
