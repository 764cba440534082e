version: 1
coordinator: workstation.example.com
ssh_config: ssh/config
hosts:
  - spare
  - address: ubuntu@rented.example.com
    name: rented
    devices: [cuda:0, cpu]
    directory: ~/project
    python: ~/project/.venv/bin/python
    env: {OMP_NUM_THREADS: 4}
    tunnel: true
