-- The server's own certificate and its key, in PEM form. Tokens carry its fingerprint.
CREATE TABLE certificate (
    pem TEXT NOT NULL,
    fingerprint TEXT NOT NULL
);
