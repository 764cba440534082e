"""The torch side of a rank: its link, its flat buffer, its reducers and its process group."""
