"""Who may use each route of a closed service. A route with no row here fails the tests."""

ANYONE = "anyone"  # needs no credentials
CALLER = "caller"  # 401 without good credentials
AGENT = "agent"  # and 403 for all but the mesh's agents
MEMBER = "member"  # ... but agents and operators
OPERATOR = "operator"  # ... but operators
SCRAPER = "scraper"  # ... but operators and tokens made with --metrics

# A row holds for the gateway and for an agent, whichever has the route. `*` is every verb that
# the route takes. The gateway has the first nine again under /agents/{agent}.
ROWS = {
    "POST /": CALLER,
    "POST /rpc": CALLER,
    "POST /rpc/": CALLER,
    "* /rest": CALLER,
    "* /rest/{path:path}": CALLER,
    "GET /.well-known/agent-card.json": ANYONE,
    "GET /.well-known/agent.json": ANYONE,
    "GET /.well-known/agent-card-http.json": ANYONE,
    "GET /.well-known/jwks.json": ANYONE,
    "GET /healthz": ANYONE,
    "GET /readyz": ANYONE,
    "GET /metrics": SCRAPER,
    "GET /admin/keys": OPERATOR,
    "POST /admin/keys": OPERATOR,
    "POST /admin/api-keys": OPERATOR,
    "POST /admin/certificates": OPERATOR,
    "POST /admin/revocations": OPERATOR,
    "POST /admin/invites": OPERATOR,
    "GET /admin/audit": OPERATOR,
    "POST /admin/tasks/{task}/retry": OPERATOR,
    "POST /admin/erasures": OPERATOR,
    "POST /admin/exports": OPERATOR,
    "POST /admin/user-data": OPERATOR,
    "GET /registry/erasures": AGENT,
    "GET /admin/tasks/versions": OPERATOR,
    "GET /admin/tasks": OPERATOR,
    "GET /admin/tasks/tally": OPERATOR,
    "GET /admin/tasks/{task}/detail": OPERATOR,
    "POST /admin/tasks/cancel": OPERATOR,
    "POST /admin/tasks/resume": OPERATOR,
    "POST /admin/tasks/{task}/wake": OPERATOR,
    "POST /registry/wake/{agent}/{task}": AGENT,
    "GET /inbox": CALLER,
    "POST /inbox/{id}": CALLER,
    "POST /questions/list": CALLER,
    "POST /questions/answer": CALLER,
    "GET /questions/{task}": CALLER,
    "POST /callbacks/{token}": ANYONE,  # The token in its path is the credential.
    "POST /admin/callbacks": OPERATOR,
    "POST /registry/find": CALLER,
    "POST /registry/audience": CALLER,
    "GET /registry/keyring": MEMBER,
    "PUT /registry/agents/{name}/{instance}": AGENT,
    "DELETE /registry/agents/{name}/{instance}": AGENT,
    "POST /registry/enrol": ANYONE,  # The invite in its body is the credential.
    "POST /registry/certificate": AGENT,
    "POST /registry/successor": AGENT,
    "POST /registry/audit": AGENT,
    "GET /registry/revocations": AGENT,
    "GET /usage": CALLER,
    "GET /admin/usage": OPERATOR,
    "POST /registry/usage": AGENT,
    "POST /registry/traffic": AGENT,
    "GET /registry/foreign": OPERATOR,
    "POST /registry/foreign": OPERATOR,
    "DELETE /registry/foreign/{name}": OPERATOR,
    "GET /.well-known/ard.json": ANYONE,
    "GET /.well-known/ai-catalog.json": ANYONE,
    "POST /search": CALLER,
    "POST /explore": ANYONE,  # It only says that it is not implemented.
    "GET /agents": CALLER,
    "GET /agents/{name}/history": CALLER,
    "* /mcp": CALLER,
    "GET /traces/{task}": CALLER,
    "GET /traces/{task}/events": CALLER,
    "GET /traces/{task}/records": OPERATOR,
    "GET /traces/{task}/results/{key}": OPERATOR,
    "GET /console": ANYONE,
    "GET /console/static/{path:path}": ANYONE,
    "POST /console/api/sign-in": ANYONE,  # The code in its body is the credential.
    "POST /console/api/links": OPERATOR,
    "GET /console/api/me": CALLER,
    "GET /console/api/agents": CALLER,
    "GET /console/api/agents/{name}": CALLER,
    "GET /console/api/tasks": CALLER,
    "GET /console/api/map": CALLER,
}
