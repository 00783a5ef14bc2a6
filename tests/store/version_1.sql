-- A dump of a gramarye.db that the store wrote at format version 1.
BEGIN TRANSACTION;
CREATE TABLE chats (
            id TEXT PRIMARY KEY,
            user TEXT NOT NULL,
            title TEXT,
            setup TEXT NOT NULL,
            origin TEXT,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            revision INTEGER NOT NULL DEFAULT 0,
            UNIQUE (user, origin)
        );
INSERT INTO "chats" VALUES('085cc40a3514f3dcf92b89c3','owner','Größe','{"mode": "chat", "character": "Ada", "persona": "Me", "system_prompt": "Be brief."}',NULL,1.79858916968300962453e+09,1700000000.0,3);
INSERT INTO "chats" VALUES('48de5efafdbe60c2ae6086e7','user:bob','Mine','{"mode": "instruct", "character": "", "persona": "", "system_prompt": ""}',NULL,1.79858916971172833445e+09,1.79858916971172833445e+09,1);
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
        );
INSERT INTO "messages" VALUES(1,'085cc40a3514f3dcf92b89c3',NULL,1,'user',1700000000.0,NULL,'Q','','[{"name": "a.txt", "text": "sent"}]','[]','');
INSERT INTO "messages" VALUES(2,'085cc40a3514f3dcf92b89c3',1,2,'assistant',1700000000.0,NULL,'A','','[]','[]','');
INSERT INTO "messages" VALUES(3,'085cc40a3514f3dcf92b89c3',2,2,'user',1700000000.0,NULL,'Later','','[]','[]','');
INSERT INTO "messages" VALUES(4,'085cc40a3514f3dcf92b89c3',1,3,'assistant',1700000000.0,'{"state": "finished", "model": "m", "constraint": null, "reached_limit": false, "was_steered": false, "num_prompt_tokens": 0, "num_tokens": 0, "seconds": 0, "warnings": [], "error": ""}','B','','[]','[]','');
INSERT INTO "messages" VALUES(5,'48de5efafdbe60c2ae6086e7',NULL,1,'user',1700000000.0,NULL,'Mine','','[]','[]','');
CREATE TABLE preferences (
            user TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (user, name)
        );
INSERT INTO "preferences" VALUES('owner','mode','"chat"');
INSERT INTO "preferences" VALUES('owner','attached_files','[{"name": "unsent.txt", "text": "s\u00fc\u00df"}]');
INSERT INTO "preferences" VALUES('user:bob','attached_files','[]');
CREATE INDEX chats_by_age ON chats (user, updated_at);
CREATE INDEX messages_by_chat ON messages (chat_id);
CREATE INDEX messages_by_parent ON messages (parent_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('messages',5);
COMMIT;
PRAGMA user_version = 1;
