"""The parts of a training process (a rank) that need torch and no Lightning.

They are its link to the host's agent, the flat buffer for its model, the reducers that average it, and its process
group.
"""
