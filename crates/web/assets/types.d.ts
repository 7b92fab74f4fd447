/** The JSON that the server sends. `src/model.rs` defines it. */

export type TextNode =
  | string
  | { style: "bold" | "italic" | "strike" | "code" | "quote" | "heading"; children: TextNode[] }
  | { style: "link"; url: string; children: TextNode[] }
  | { style: "block"; language: string; code: string }
  | { style: "table"; rows: string[][] };

export interface StoredFile {
  id: string;
  name: string;
  size: number;
  image_type: string | null;
}

/** The message that another one replies to. */
export interface Quote {
  id: number;
  excerpt: string;
}

export interface Message {
  id: number;
  revision: number;
  /** The empty string is the main conversation. */
  conversation: string;
  /** The key that the browser chose, or null if the agent or Sluice wrote the message. */
  client_key: string | null;
  at: number;
  text: TextNode[];
  buttons: { label: string; data: string }[];
  files: StoredFile[];
  quote: Quote | null;
  reaction: string | null;
  is_working: boolean;
}

export interface Conversation {
  id: string;
  title: string;
}

export type Session =
  | { is_paired: false; pairing_text: TextNode[] | null }
  | {
      is_paired: true;
      sender_id: string;
      is_approver: boolean;
      banner: string | null;
      revision: number;
      max_file_size: number;
      conversations: Conversation[];
      open_prompts: Message[];
      /** The newest page of the conversation that the request named. */
      messages: Message[] | null;
      commands: { name: string; description: string }[];
    };

/** A message that the server has not confirmed. */
export interface Draft {
  key: string;
  sender_id: string;
  conversation: string;
  at: number;
  text: string;
  files: File[];
  quote: Quote | null;
  /** Why the server refused it. */
  error?: string;
}

export interface LogEntry {
  at: number;
  state: string;
  sender: string;
  text: string;
  event_id: number | null;
}

export interface Activity {
  sessions: { name: string; project: string; role: string; reason: string }[];
  pending_count: number;
  problems: string[];
  queued: LogEntry[];
  entries: LogEntry[];
}
