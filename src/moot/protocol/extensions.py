"""Lists the URIs of Moot's A2A extensions. Each is also the metadata key for what it carries."""

# `Last-Event-ID` on SubscribeToTask; over gRPC, each event's position is in its metadata.
RESUME = "urn:moot:ext:resume:v1"
# The same caller and messageId get the same task, so a send is safe to repeat.
DEDUPE = "urn:moot:ext:dedupe:v1"
# Limits for a tree of calls, in a request's metadata; what was used, in a task's.
BUDGET = "urn:moot:ext:budget:v1"
# In the card's params: each typed skill's JSON Schema, by skill id.
SCHEMAS = "urn:moot:ext:schemas:v1"
# In a request's metadata: the conversation so far, where it began with other agents.
TRANSCRIPT = "urn:moot:ext:transcript:v1"
# In a reply's metadata: which agent the router chose, and why.
ROUTE = "urn:moot:ext:route:v1"
# In a request's metadata, between Moot's agents: the id of the task that makes the call.
PARENT = "urn:moot:ext:parent:v1"
# In a message's metadata: people besides the user will see the answer.
PUBLIC = "urn:moot:ext:public:v1"
# In a message's metadata: its act in an auction, by the Contract Net protocol.
AUCTION = "urn:moot:ext:auction:v1"
# In a card that the gateway fronts: no key that its operator trusts signed the agent's own card.
UNVERIFIED = "urn:moot:ext:unverified:v1"
# In a question's metadata: its id, and perhaps its schema and its end. In an answer's: that id.
QUESTION = "urn:moot:ext:question:v1"
# A task's `metadata.waiting` or `metadata.held` says why it is WORKING with nothing to show.
WAITS = "urn:moot:ext:waits:v1"
# In an artifact's metadata: a crashed attempt wrote it, and it is no part of the result.
WITHDRAWN = "urn:moot:ext:withdrawn:v1"
# In an artifact's metadata: its text parts are separate texts, not the chunks of a stream.
SEPARATE = "urn:moot:ext:separate:v1"
# In a part's metadata: the `size` of the stored file that its URL names.
FILE = "urn:moot:ext:file:v1"

# It is true in the metadata of an ended task if some work in its tree may have been done unseen.
OUTCOME_UNKNOWN = "outcomeUnknown"
# A skill with this tag, followed by a topic's name, subscribes to the topic.
TOPIC_TAG = "topic:"
