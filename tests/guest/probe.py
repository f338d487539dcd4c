"""Runs in a guest: `probe.py EXPRESSION...` prints each one's value, or the name of its exception."""

import json
import socket
import sys


def dial(host, port):
    return socket.create_connection((host, port), timeout=200)


def talk(connection, *pieces):
    """All that comes back until the other side closes."""
    for piece in pieces:
        connection.sendall(piece.encode())
    return connection.makefile("rb").read().decode()


def echo(host, port=7):
    connection = dial(host, port)
    connection.sendall(b"ping")
    connection.shutdown(socket.SHUT_WR)
    return talk(connection)


def request(name, last=True, path="/ok"):
    return f"GET {path} HTTP/1.1\r\nHost: {name}\r\n" + ("Connection: close\r\n\r\n" if last else "\r\n")


def statuses(text):
    return [int(reply[:3]) for reply in text.split("HTTP/1.1 ")[1:]]


def http(host, *names):
    return statuses(talk(dial(host, 80), *(request(name, name is names[-1]) for name in names)))


def https(host, greeting, name=None):
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return statuses(
        talk(context.wrap_socket(dial(host, 443), server_hostname=greeting), request(name or greeting))
    )


def udp(host, port, data=b"ping"):
    connection = socket.socket(type=socket.SOCK_DGRAM)
    connection.settimeout(200)
    connection.connect((host, port))
    connection.send(data)
    return connection.recv(1 << 16).decode("latin-1")


def question(name, kind):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return b"id\1\0\0\1\0\0\0\0\0\0" + labels + bytes([0, 0, kind, 0, 1])


def ask_over_tcp(name, kind):
    connection, query = dial("192.0.0.1", 53), question(name, kind)
    connection.sendall(len(query).to_bytes(2) + query)
    return connection.recv(4096).decode("latin-1")


def resolve(name):
    return sorted({found[4][0] for found in socket.getaddrinfo(name, 80)})


def attempt(expression):
    try:
        return eval(expression)
    except OSError as error:
        return type(error).__name__


print(json.dumps([attempt(expression) for expression in sys.argv[1:]]))
