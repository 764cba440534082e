"""Holds every place where the plugin changes an object that is not ours, or looks into the script's objects.

`trainer/` changes Lightning's objects, where Lightning has no public hook. `script/` watches the script's own. Each
module there says why it is needed, and what it costs if it guesses wrong.
"""
