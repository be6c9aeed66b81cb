"""What `specdec bench` needs, and the command that checks a GPU without the rest of `specdec doctor`."""
