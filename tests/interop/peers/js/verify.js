// Prints whether a card verifies in @a2a-js/sdk. Arguments: the card and the JWKS, as JSON.
import { verifyAgentCardSignature } from "@a2a-js/sdk";

const [card, jwks] = process.argv.slice(2).map((text) => JSON.parse(text));
console.debug = () => {}; // The SDK reports each signature that it passes over.
const verify = verifyAgentCardSignature(async (kid) => jwks.keys.find((key) => key.kid === kid));
console.log(await verify(card).then(() => true, () => false));
