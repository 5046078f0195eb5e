"""How ranks reach each other: the mesh, its communicators, and control exchanges."""
