-- A dump of a gramarye.db that the store wrote at format version 2.
BEGIN TRANSACTION;
CREATE TABLE chats (
            id TEXT PRIMARY KEY,
            user TEXT NOT NULL,
            title TEXT,
            setup TEXT NOT NULL,
            origin TEXT,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            revision INTEGER NOT NULL DEFAULT 0, deleted_at REAL,
            UNIQUE (user, origin)
        );
INSERT INTO "chats" VALUES('8c8130cbbfc6f0ffaed9a29d','owner','Kept','{"mode": "instruct", "character": "", "persona": "", "system_prompt": ""}',NULL,1700000000.0,1700000000.0,2,NULL);
CREATE TABLE drafts (
            chat_id TEXT PRIMARY KEY REFERENCES chats ON DELETE CASCADE, text TEXT NOT NULL, attachments TEXT NOT NULL
        );
INSERT INTO "drafts" VALUES('8c8130cbbfc6f0ffaed9a29d','unsent','[{"name": "b.txt", "text": "s\u00fc\u00df"}]');
CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
            parent_id INTEGER REFERENCES messages,
            chosen_at INTEGER NOT NULL,
            role TEXT NOT NULL,
            created_at REAL NOT NULL,
            facts TEXT,
            content TEXT NOT NULL,
            reasoning TEXT NOT NULL,
            attachments TEXT NOT NULL,
            steps TEXT NOT NULL,
            visible_html TEXT NOT NULL
        , is_taken_back INTEGER NOT NULL DEFAULT 0, deletion INTEGER, deleted_at REAL);
INSERT INTO "messages" VALUES(1,'8c8130cbbfc6f0ffaed9a29d',NULL,1,'user',1700000000.0,NULL,'Q','','[{"name": "a.txt", "text": "sent"}]','[]','',0,NULL,NULL);
INSERT INTO "messages" VALUES(2,'8c8130cbbfc6f0ffaed9a29d',1,1,'assistant',1700000000.0,NULL,'A','','[]','[{"text": "Wait.", "calls": [{"id": "1", "name": "clock", "arguments": "{}", "state": "done", "result": "noon"}]}]','',0,NULL,NULL);
INSERT INTO "messages" VALUES(3,'8c8130cbbfc6f0ffaed9a29d',2,1,'user',1700000000.0,NULL,'Deleted','','[]','[]','',0,2,1700000000.0);
CREATE TABLE preferences (
            user TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (user, name)
        );
INSERT INTO "preferences" VALUES('owner','mode','"chat"');
CREATE INDEX chats_by_age ON chats (user, updated_at);
CREATE INDEX messages_by_chat ON messages (chat_id);
CREATE INDEX messages_by_parent ON messages (parent_id);
CREATE INDEX deleted_messages ON messages (chat_id, deletion, deleted_at) WHERE deletion IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('messages',3);
COMMIT;
PRAGMA user_version = 2;
