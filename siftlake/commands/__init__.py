"""The declaration of every command: its options, their defaults and help, and the module that implements it.

Python, the CLI, jobs and the dashboard all read these declarations. The package imports no heavy library, which keeps
`--help` fast.
"""
