- name: Look for an identity
  ansible.builtin.stat:
    path: /var/lib/ctxcert-agent/node.json
  register: ctxcert_joined

- name: Check the variables
  ansible.builtin.assert:
    that:
      - ctxcert_wheel | length > 0
      - ctxcert_backends | length > 0
      - ctxcert_joined.stat.exists or ctxcert_token | length > 0
    fail_msg: Set ctxcert_wheel, ctxcert_backends and, for a host that has not joined, ctxcert_token.
    quiet: true

- name: Look for the Debian package
  ansible.builtin.stat:
    path: /var/lib/dpkg/info/ctxcert.md5sums
  register: ctxcert_package

- name: Leave the Debian package's files alone
  ansible.builtin.assert:
    that: not ctxcert_package.stat.exists
    fail_msg: /opt/ctxcert belongs to the Debian package. Upgrade it with apt, or remove it first.
    quiet: true

- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: [/opt/ctxcert, /opt/ctxcert/dist, /etc/ctxcert]

- name: Copy the wheel and its constraints
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /opt/ctxcert/dist/
    mode: "0644"
  loop: ["{{ ctxcert_wheel }}", "{{ ctxcert_checkout }}/constraints.txt"]
  register: ctxcert_copied

- name: Install ctxcert
  ansible.builtin.shell:
    # The mark is written last, so that an install which broke off is done again. The second pip call replaces
    # a build that has the same version number.
    cmd: |
      set -e
      umask 022
      rm -f /opt/ctxcert/dist/installed-*
      {{ ctxcert_python | quote }} -m venv /opt/ctxcert
      /opt/ctxcert/bin/pip install --quiet --constraint /opt/ctxcert/dist/constraints.txt {{ wheel | quote }}
      /opt/ctxcert/bin/pip install --quiet --no-deps --force-reinstall {{ wheel | quote }}
      touch {{ mark }}
    creates: "{{ mark }}"
  vars:
    wheel: /opt/ctxcert/dist/{{ ctxcert_wheel | basename }}
    mark: /opt/ctxcert/dist/installed-{{ ctxcert_copied.results | map(attribute='checksum') | join | hash('sha1') }}

- name: Put the command on PATH
  ansible.builtin.file:
    src: /opt/ctxcert/bin/ctxcert
    dest: /usr/local/bin/ctxcert
    state: link
  when: not ansible_check_mode

- name: Write the config
  ansible.builtin.template:
    src: agent.toml.j2
    dest: /etc/ctxcert/agent.toml
    mode: "0644"
  notify: Restart the agent

- name: Set up the user, the folders and the service
  ansible.builtin.command:
    argv: [/opt/ctxcert/bin/ctxcert, agent, install]
  register: ctxcert_installed
  changed_when: "'Nothing was changed' not in ctxcert_installed.stdout"

- name: Join the fleet, which starts the agent
  ansible.builtin.command:
    argv: [/opt/ctxcert/bin/ctxcert, agent, join, "-", --name, "{{ ctxcert_name }}"]
    stdin: "{{ ctxcert_token }}"
    creates: /var/lib/ctxcert-agent/node.json
  register: ctxcert_join
  no_log: true
  failed_when: false

- name: Say why joining failed
  ansible.builtin.fail:
    msg: "{{ ctxcert_join.stderr | default(ctxcert_join.msg) }}"
  when: ctxcert_join.rc | default(0) != 0

- name: Show the cells found
  ansible.builtin.debug:
    var: ctxcert_join.stdout_lines
  when: not ctxcert_joined.stat.exists

- name: Apply the changes
  ansible.builtin.meta: flush_handlers
