// An example channel server on the official TypeScript MCP SDK. It sends one event and logs the reply.
//
//   npm install @modelcontextprotocol/sdk
//   echo '{"mcpServers": {"example": {"command": "node", "args": ["example-channel.mjs"]}}}' > servers.json
//   sluice-host --channels example --mcp-config servers.json
import { Server } from '@modelcontextprotocol/sdk/server/index.js'
import { StdioServerTransport } from '@modelcontextprotocol/sdk/server/stdio.js'
import { CallToolRequestSchema, ListToolsRequestSchema } from '@modelcontextprotocol/sdk/types.js'

const capabilities = { experimental: { 'claude/channel': {} }, tools: {} }
const server = new Server({ name: 'example', version: '1.0.0' }, { capabilities })

const properties = { chat_id: { type: 'string' }, text: { type: 'string' } }
const reply = { name: 'reply', description: 'Reply to a message', inputSchema: { type: 'object', properties } }
server.setRequestHandler(ListToolsRequestSchema, () => ({ tools: [reply] }))
server.setRequestHandler(CallToolRequestSchema, ({ params }) => {
  // Stdout carries only protocol frames.
  console.error(`Reply in ${params.arguments.chat_id}: ${params.arguments.text}`)
  return { content: [{ type: 'text', text: 'ok' }] }
})

server.oninitialized = () =>
  server.notification({
    method: 'notifications/claude/channel',
    params: { content: 'The deploy is ready. Go ahead?', meta: { chat_id: 'deploy-1' } },
  })
await server.connect(new StdioServerTransport())
