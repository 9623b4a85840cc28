// Package ctxcert tells a model server what context it may advertise.
//
// It asks the ctxcert agent on this host, or the aggregator, and believes only what a trusted key has signed.
package ctxcert

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "ctxcert.invalid/client/ctxcertpb"
)

// DefaultSocket is where an agent listens under systemd.
const DefaultSocket = "/run/ctxcert/agent.sock"

const (
	defaultPort    = "7461"
	defaultTimeout = 2 * time.Second
	getMethod      = "/ctxcert.v1.CertificateService/Get"
	// The aggregator is known by its CA and this name, so that it can move to any address.
	serverName = "aggregator.ctxcert.invalid"
)

// Config says whom to ask and whom to trust. The zero value asks the agent on this host.
type Config struct {
	// Socket is the agent's. The default is DefaultSocket.
	Socket string
	// Identity is a folder that `ctxcert login` filled. With it, the aggregator is asked instead of an agent.
	Identity string
	// Addresses are tried in order, instead of those kept with the identity.
	Addresses []string
	// Node is the host that answers must be about. The aggregator needs it.
	Node string
	// Keys is a file from `ctxcert certs keys`. The aggregator needs it; for an agent, the default is beside its socket.
	Keys string
	// Memory is a file for the sequence numbers seen. Without one, they are forgotten with the Client.
	Memory string
	// Timeout bounds a call whose context allows longer. The default is two seconds.
	Timeout time.Duration
	// MaxAge, unless 0, gives no tokens unless the aggregator has stated this recently that the record is current.
	MaxAge time.Duration
}

// A Client is safe for concurrent use, and holds no connection between calls.
type Client struct {
	config Config
	memory *memory

	renewer renewer
}

// New fails only on a Config that could never work. Nothing has to be running or installed yet.
func New(config Config) (*Client, error) {
	if config.Identity != "" && (config.Socket != "" || config.Node == "" || config.Keys == "") {
		return nil, errors.New("ctxcert: with an Identity, give Node and Keys, and no Socket")
	}
	if config.Identity == "" && len(config.Addresses) > 0 {
		return nil, errors.New("ctxcert: Addresses needs an Identity")
	}
	if config.MaxAge < 0 {
		return nil, errors.New("ctxcert: MaxAge must be above 0, or 0 for no limit")
	}
	if config.Socket == "" {
		config.Socket = DefaultSocket
	}
	if config.Keys == "" {
		config.Keys = filepath.Join(filepath.Dir(config.Socket), "keys.pem")
	}
	if config.Timeout <= 0 {
		config.Timeout = defaultTimeout
	}
	return &Client{config: config, memory: newMemory(config.Memory)}, nil
}

// Context says what may be advertised for a model. Whatever goes wrong, the answer is 0 tokens and the reason.
func (c *Client) Context(ctx context.Context, question Question) Advice {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	advice, err := c.advise(ctx, question)
	if err != nil {
		return Advice{State: Unavailable, Reason: "No certificate could be read: " + err.Error()}
	}
	return advice
}

func (c *Client) advise(ctx context.Context, question Question) (advice Advice, err error) {
	query, err := question.query(c.config.Node)
	if err != nil {
		return advice, err
	}
	answer, err := c.get(ctx, query)
	if err != nil {
		return advice, err
	}
	keys, err := loadKeys(c.config.Keys)
	if err != nil {
		return advice, err
	}
	err = c.memory.update(ctx, func(seen floors) { advice = advise(answer, query, keys, seen, time.Now(), c.config.MaxAge) })
	return advice, err
}

func (c *Client) get(ctx context.Context, query *pb.Query) (*pb.Answer, error) {
	if c.config.Identity == "" {
		return ask(ctx, "unix", c.config.Socket, insecure.NewCredentials(), query)
	}
	addresses, identity, err := c.identity() // each time, since it is renewed in place
	if err != nil {
		return nil, err
	}
	var problems []string
	for position, address := range addresses {
		deadline, _ := ctx.Deadline()
		share, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(len(addresses)-position))
		answer, err := ask(share, "tcp", withPort(address), identity, query)
		cancel()
		if err == nil {
			c.renewIfNeeded(ctx, withPort(address))
		}
		if code := status.Code(err); code != codes.Unavailable && code != codes.DeadlineExceeded {
			return answer, err
		}
		problems = append(problems, fmt.Sprintf("%s: %s", address, status.Convert(err).Message()))
	}
	return nil, errors.New(strings.Join(problems, "; "))
}

func ask(ctx context.Context, network, address string, creds credentials.TransportCredentials, query *pb.Query) (*pb.Answer, error) {
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, network, address)
	}
	connection, err := grpc.NewClient("passthrough:///"+serverName, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(creds))
	if err != nil {
		return nil, err
	}
	defer connection.Close()
	answer := &pb.Answer{}
	return answer, connection.Invoke(ctx, getMethod, query, answer)
}

func withPort(address string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), defaultPort)
}

func (c *Client) identity() ([]string, credentials.TransportCredentials, error) {
	files := map[string][]byte{}
	for _, name := range []string{"address", "ca.pem", "identity.pem"} {
		data, err := os.ReadFile(filepath.Join(c.config.Identity, name))
		if err != nil {
			return nil, nil, err
		}
		files[name] = data
	}
	addresses, roots := c.config.Addresses, x509.NewCertPool()
	if len(addresses) == 0 {
		addresses = strings.Fields(string(files["address"]))
	}
	pair, err := tls.X509KeyPair(files["identity.pem"], files["identity.pem"])
	if err != nil || len(addresses) == 0 || !roots.AppendCertsFromPEM(files["ca.pem"]) {
		return nil, nil, fmt.Errorf("the identity in %s is damaged; run `ctxcert login`", c.config.Identity)
	}
	config := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: roots, ServerName: serverName}
	return addresses, credentials.NewTLS(config), nil
}
