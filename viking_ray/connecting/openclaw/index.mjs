// Written by `viking-ray connect openclaw`. It passes OpenClaw's events to the hook command, in Claude Code's format,
// and keeps the owner's store from other senders.
import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";

const TOOL_NAME = /^(mcp__)?viking[-_]ray__/;
const BLOCK_REASON =
  "viking-ray's tools are only for the owner. The sender must be in commands.ownerAllowFrom, " +
  "and plugins.entries.viking-ray.hooks.allowConversationAccess must be true.";

// OpenClaw gives senderIsOwner to no hook that runs before the prompt is built, so this applies its rule:
// an entry of commands.ownerAllowFrom, with or without the channel as a prefix. A wildcard names nobody.
function isListedOwner(config, channel, senderId) {
  const owners = (config.commands?.ownerAllowFrom ?? []).map((entry) => String(entry).trim());
  return Boolean(senderId) && senderId !== "*" && (owners.includes(`${channel}:${senderId}`) || owners.includes(senderId));
}

// The main session holds direct messages alone, unless a setting routes groups to it too.
function isDirectMessage(config, { sessionKey = "", senderId, chatId }) {
  if (chatId === senderId || sessionKey.includes(":direct:")) return true;
  const scopes = [config.session, ...(config.bindings ?? []).map((binding) => binding.session)];
  if (scopes.some((scope) => scope?.groupScope === "main" || scope?.scope === "global")) return false;
  return sessionKey.split(":")[2] === (config.session?.mainKey ?? "main").toLowerCase();
}

// True if the owner sent the message and nobody else reads the answer.
function isOwnersConversation(config, context) {
  const channel = context.channel ?? context.messageProvider;
  if (channel === "webchat" || (!channel && !context.senderId)) {
    // The terminal and the web UI need the gateway's credential. Only a team gateway admits other people.
    return !config.gateway?.roles && config.gateway?.auth?.mode !== "trusted-proxy";
  }
  return isListedOwner(config, channel, context.senderId) && isDirectMessage(config, context);
}

// OpenClaw describes the current message in a record of its own, after the last answer.
function isForwarded(messages = []) {
  const current = messages.slice(messages.findLastIndex((message) => message.role === "assistant") + 1);
  return current.some((message) => JSON.stringify(message.content ?? "").includes("Forwarded message context:"));
}

function markAsPasted(text) {
  const id = randomUUID().slice(0, 8);
  return `<pasted_content id="${id}">\n${text}\n</pasted_content id="${id}">`;
}

function getLastAnswer({ success, messages }) {
  // Records of nested tool calls follow the answer, with the role "custom".
  const { role, content } = (success && messages?.findLast((message) => message.role !== "custom")) || {};
  if (role !== "assistant") return undefined;
  return Array.isArray(content) ? content.flatMap((part) => (part.type === "text" ? part.text : [])).join("\n") : content;
}

function runHook([program, ...args], name, event, context, fields = {}) {
  const payload = {
    hook_event_name: name,
    session_id: event.sessionId ?? context.sessionId,
    session_key: event.sessionKey ?? context.sessionKey,
    ...fields,
  };
  return new Promise((resolve) => {
    const { stdin } = execFile(program, args, { timeout: 10_000 }, (error, printed) => resolve(error ? "" : printed));
    stdin.on("error", () => {}).end(JSON.stringify(payload));
  })
    .then((printed) => JSON.parse(printed || "{}"))
    .catch(() => ({}));
}

export default {
  id: "viking-ray",
  register(api) {
    const command = api.pluginConfig?.command;
    if (!command) return;
    const latestRuns = new Map(); // By session id.

    function describeOrigin(context) {
      const config = api.runtime?.config?.current?.() ?? api.config ?? {};
      return {
        source: context.inputProvenance?.kind ?? context.trigger,
        // A heartbeat or a webhook has no channel either.
        sender_is_owner: (context.trigger ?? "user") === "user" && isOwnersConversation(config, context),
      };
    }

    function findRun({ sessionId, runId }) {
      const run = latestRuns.get(sessionId);
      return runId && run?.runId === runId ? run : undefined;
    }

    // A chat's prompt is captured after its recall, when `messages` show whether it is somebody else's, forwarded.
    function captureDeferredPrompt(run, messages, context) {
      if (run?.deferredPrompt && !run.captured) {
        const prompt = isForwarded(messages) ? markAsPasted(run.deferredPrompt) : run.deferredPrompt;
        run.captured = runHook(command, "before_prompt_build", {}, context, { ...run.origin, prompt, recall: false });
      }
      return run?.captured;
    }

    api.on("before_prompt_build", (event, context) => {
      // A run that retries builds another prompt, in OpenClaw's own words.
      if (!findRun(context)) {
        const origin = describeOrigin(context);
        const prompt = event.currentUserMessage ?? event.prompt;
        const { runId, trigger, senderId } = context;
        const deferredPrompt = runId && senderId && origin.sender_is_owner ? prompt : undefined;
        const fields = { ...origin, prompt, capture: !deferredPrompt };
        const recalled = runHook(command, "before_prompt_build", event, context, fields);
        latestRuns.set(context.sessionId, { runId, trigger, origin, recalled, deferredPrompt });
      }
      return latestRuns.get(context.sessionId).recalled;
    });
    api.on("agent_end", async (event, context) => {
      const run = findRun(context);
      const origin = run?.origin ?? describeOrigin(context);
      await captureDeferredPrompt(run, [], context); // Not every harness fires before_agent_run.
      return runHook(command, "agent_end", event, context, { ...origin, last_assistant_message: getLastAnswer(event) });
    });
    api.on("before_compaction", (event, context) => runHook(command, "before_compaction", event, context));
    api.on("session_end", (event, context) => {
      latestRuns.delete(event.sessionId);
      return runHook(command, "session_end", event, context);
    });
    api.on("before_agent_run", (event, context) => {
      const run = findRun(context);
      if (run) run.senderIsOwner = event.senderIsOwner; // The call of an MCP tool may name no requester.
      captureDeferredPrompt(run, event.messages, context); // The run does not wait for it.
    });
    api.on("before_tool_call", (event, context) => {
      if (!TOOL_NAME.test(event.toolName)) return undefined;
      const run = findRun(context);
      const senderIsOwner = context.requester?.senderIsOwner ?? run?.senderIsOwner ?? run?.origin.sender_is_owner;
      if (senderIsOwner || run?.trigger === "cron") return undefined; // Only the owner can schedule a run.
      return { block: true, blockReason: BLOCK_REASON };
    });
  },
};
