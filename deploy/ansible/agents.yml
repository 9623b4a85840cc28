- name: Install ctxcert agents and join them to the fleet
  hosts: all
  become: true
  roles:
    - ctxcert_agent
