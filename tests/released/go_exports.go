//go:build ignore

// Prints the exported names of the Go packages in the given folders, as JSON: each name with its type or value.
package main

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"log"
	"os"
	"path/filepath"
	"strings"
)

type exports map[string]string

func main() {
	found := exports{}
	for _, folder := range os.Args[1:] {
		paths, _ := filepath.Glob(filepath.Join(folder, "*.go"))
		for _, path := range paths {
			if !strings.HasSuffix(path, "_test.go") {
				found.addFile(path)
			}
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(found); err != nil {
		log.Fatal(err)
	}
}

func (found exports) addFile(path string) {
	file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
	if err != nil {
		log.Fatal(err)
	}
	prefix := file.Name.Name + "."
	for _, declaration := range file.Decls {
		switch declaration := declaration.(type) {
		case *ast.FuncDecl:
			found.addFunction(prefix, declaration)
		case *ast.GenDecl:
			for _, spec := range declaration.Specs {
				switch spec := spec.(type) {
				case *ast.TypeSpec:
					found.addType(prefix, spec)
				case *ast.ValueSpec:
					found.addValues(prefix, declaration.Tok, spec)
				}
			}
		}
	}
}

func (found exports) addFunction(prefix string, function *ast.FuncDecl) {
	if function.Recv != nil {
		receiver := strings.TrimPrefix(typesOf(function.Recv), "*")
		if !ast.IsExported(receiver) {
			return
		}
		prefix += receiver + "."
	}
	if function.Name.IsExported() {
		signature := "func(" + typesOf(function.Type.Params) + ") (" + typesOf(function.Type.Results) + ")"
		found[prefix+function.Name.Name] = signature
	}
}

func (found exports) addType(prefix string, spec *ast.TypeSpec) {
	if !spec.Name.IsExported() {
		return
	}
	name := prefix + spec.Name.Name
	structure, isStruct := spec.Type.(*ast.StructType)
	if !isStruct {
		found[name] = "type " + types.ExprString(spec.Type)
		return
	}
	found[name] = "struct"
	for _, field := range structure.Fields.List {
		for _, fieldName := range field.Names {
			if fieldName.IsExported() {
				found[name+"."+fieldName.Name] = types.ExprString(field.Type)
			}
		}
	}
}

func (found exports) addValues(prefix string, kind token.Token, spec *ast.ValueSpec) {
	for i, name := range spec.Names {
		if !name.IsExported() {
			continue
		}
		description := kind.String()
		if spec.Type != nil {
			description += " " + types.ExprString(spec.Type)
		}
		if kind == token.CONST && i < len(spec.Values) {
			description += " = " + types.ExprString(spec.Values[i])
		}
		found[prefix+name.Name] = description
	}
}

// typesOf leaves out the names of parameters, since no caller depends on them.
func typesOf(fields *ast.FieldList) string {
	if fields == nil {
		return ""
	}
	var listed []string
	for _, field := range fields.List {
		for range max(1, len(field.Names)) {
			listed = append(listed, types.ExprString(field.Type))
		}
	}
	return strings.Join(listed, ", ")
}
