# A wheel on the controller, from `make release`.
ctxcert_wheel: ""
# From `ctxcert token create --uses N`. Only hosts that have not joined need it.
ctxcert_token: ""
ctxcert_name: "{{ inventory_hostname }}"
ctxcert_python: python3
ctxcert_contenox: /usr/local/bin/contenox
ctxcert_labels: {}
# The [[backends]] tables of agent.toml, such as [{url: "http://127.0.0.1:11434", exclude: ["*embed*"]}].
ctxcert_backends: []
# The checkout on the controller, for its constraints.txt.
ctxcert_checkout: "{{ role_path }}/../../../.."
