- name: Restart the agent
  ansible.builtin.systemd_service:
    name: ctxcert-agent
    state: restarted
    daemon_reload: true
