"""Call buffers and the save loop. Nothing here knows of Ray, torch or files."""
