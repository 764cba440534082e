version: 1
hosts:
  - address: oldbox              # as you would give it to ssh
    devices: [cuda:0, cpu]
    directory: ~/project
    python: ~/project/.venv/bin/python
    env: {OMP_NUM_THREADS: 4}
  - address: ubuntu@rented.example.com
    name: rented
    devices: 2
    tunnel: true
