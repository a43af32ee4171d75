// Runs oidc-provider on a free port, with its own login, consent and device pages.
// The routes under /test/ let a test see what was issued, and withdraw a user's grants.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";

console.info = console.warn = () => {}; // It notes each default that is in use.
const { default: Provider } = await import("oidc-provider");

const { scopes, clients, registration } = JSON.parse(process.argv[2]);
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const url = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const [issued, grants] = [[], new Map()];
let [lifetime, failures] = [3600, 0];

const provider = new Provider(url, {
  clients,
  scopes: ["openid", "offline_access", ...scopes],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  ttl: { AccessToken: () => lifetime },
  features: {
    deviceFlow: { enabled: true },
    introspection: { enabled: true },
    registration: { enabled: registration },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({
        audience,
        scope: scopes.join(" "),
        accessTokenFormat: "jwt",
      }),
    },
  },
});

provider.on("grant.saved", (grant) => grants.set(grant.jti, grant.accountId));
provider.on("grant.success", ({ body, oidc }) =>
  issued.push({ ...body, grant_type: oidc.params.grant_type, user: oidc.account?.accountId }),
);

provider.use(async (ctx, next) => {
  if (ctx.path === "/favicon.ico") return (ctx.status = 204);
  if (ctx.path === "/test/issued") return (ctx.body = issued);
  if (ctx.path === "/test/lifetime") return (ctx.body = [(lifetime = Number(ctx.query.seconds))]);
  if (ctx.path === "/test/fail") return (ctx.body = [(failures += 1)]);
  if (ctx.path === "/token" && failures && failures--) return (ctx.status = 503);
  if (ctx.path === "/test/revoke") {
    for (const [id, user] of grants) {
      if (user === ctx.query.user) await provider.Grant.adapter.destroy(id);
    }
    return (ctx.body = []);
  }
  await next();
  // Its pages would have a browser fetch a font from the internet.
  if (typeof ctx.body === "string") ctx.body = ctx.body.replaceAll(/@import url\(.*?\);/g, "");
});

server.on("request", provider.callback());
console.log(JSON.stringify({ url }));
